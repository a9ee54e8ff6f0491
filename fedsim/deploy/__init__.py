"""Running an experiment across machines, on Flower's SuperLink and SuperNodes.

`server` runs only on the server's machine, and `site` only at a site. Neither imports the other.
`setup` (`deploy init`), `members`, `local` and `apps` (Flower's way in) use both. The rest is what
both sides use: `protocol` for messages, and `folders`, `outline` and `bundle` for files.
"""
