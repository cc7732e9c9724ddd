"""Text to shards: tokenizers, the files that text comes in, and a job that can be continued."""
