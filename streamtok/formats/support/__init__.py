"""What several readers are built from: shard lists, columns, sample containers and the cache."""
