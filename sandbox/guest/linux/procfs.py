"""Where the guest finds the kernel's account of processes."""

# Libraries take a /proc/self that exists for one that they may read. So where snippets may not, the guest
# moves it out of their way.
ASIDE = "/dev/.proc"
root = "/proc"
