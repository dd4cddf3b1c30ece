"""The watchdog. Each rank posts a beat; when ranks wait, one of them reads all beats and names the cause."""
