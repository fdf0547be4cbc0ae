"""What runs inside the boundary. It needs only the standard library, and imports nothing of the host side."""
