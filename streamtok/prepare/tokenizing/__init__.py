"""Text and conversations to shards.

`api` checks the options, `inputs` finds the files and `readers` their records. `documents` and
`chats` make each record a text, `encoder` and `engines` make that ids, and `share` stores them.
`job` runs the shares: here, in other commands, or on a `cluster`.
"""
