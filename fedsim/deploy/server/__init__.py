"""The server's side.

`deploy server` is `superlink`, behind `proxy`. `deploy start` is `submitting`. Flower then runs
`coordinating` in a process of its own, with the other modules here.
"""
