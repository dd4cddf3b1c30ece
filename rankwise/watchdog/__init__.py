"""The watchdog. Each rank posts a heartbeat; when ranks wait, one of them reads all heartbeats and names the cause."""
