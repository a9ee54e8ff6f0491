"""One round of federated learning, and its parts. Start at `server.Server.run_round`.

samplers            who trains; adaptive_samplers look at the clients first
backends            where they train; clock times them, and traffic counts their bytes
transforms          what happens to an update before it leaves its client, such as compression
aggregators         from updates to their mean; fedbuff holds them until they arrive
strategy_adapter    from that to the next model, by a Flower strategy; or by server_optimizer
"""
