"""Where bytes are kept: paths on a disk or in a bucket, locks, the cache and its arrays."""
