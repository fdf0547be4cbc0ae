"""What runs inside the boundary. It needs only the standard library and `wire`."""
