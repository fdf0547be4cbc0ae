"""What the guest needs of Linux: seccomp, Landlock, mounts, processes and descriptors."""
