"""One round of federated learning, and its parts. Start at `server.Server.run_round`.

samplers            who trains
backends            where they train
transforms          what happens to an update before it leaves its client
aggregators         from updates to their mean
strategy_adapter    from that to the next model, by a Flower strategy; or by server_optimizer
"""
