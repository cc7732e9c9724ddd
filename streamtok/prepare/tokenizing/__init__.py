"""Text and conversations to shards.

`inputs` finds the files and `readers` their records. `documents` and `chats` make each record a
text, `recipe` and `engines` make that ids, and `share` stores them. `job` runs the shares.
"""
