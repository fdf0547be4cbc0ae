"""`/export NAME.patch`: the sandbox's work, as git on the host takes it. The host runs no git to write it."""
