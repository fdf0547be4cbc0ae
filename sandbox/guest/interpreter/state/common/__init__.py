"""What saving, loading and the reducers all use."""
