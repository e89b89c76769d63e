"""Making shards and manifests: index, verify, pack and ShardWriter."""
