"""Baton's messages and gRPC stubs, which `clients/python/generate` writes from the protos."""
