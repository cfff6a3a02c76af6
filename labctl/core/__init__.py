"""What labctl computes: no file, socket, clock or process is touched here."""
