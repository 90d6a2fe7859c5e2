"""Job scripts as people write them: how a server is started, signalled and ended."""
