"""The server's side.

`deploy server` is `superlink`, behind `proxy`. `deploy start` is `submit`. Flower then runs
`server_app` in a process of its own, with the other modules here.
"""
