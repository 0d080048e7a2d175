"""The benchmark of images and the store. `bench.sh store` runs it."""
