"""The local backends on a real cgroup v2, in a virtual machine that has no network and can write nowhere.

It needs Debian's qemu-system-x86, busybox-static, cpio and python3, and SANDCELL_TEST_KERNEL set to a folder
into which a linux-image package was unpacked with `dpkg -x`.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Each after those that it needs.
MODULES = """virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci
netfs fscache 9pnet 9pnet_virtio 9p"""
INIT = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module.ko; done
/busybox mkdir /host
/busybox mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 host /host
exec /busybox switch_root /host /bin/sh -c {script}
"""
SCRIPT = """
export PATH=/usr/sbin:/usr/bin PYTHONPATH={path}
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mount -t tmpfs tmp /tmp
mount -t cgroup2 -o nsdelegate cgroup /sys/fs/cgroup
cd /sys/fs/cgroup
echo +cpu +memory +pids > cgroup.subtree_control
mkdir -p delegated/main
chown -R nobody delegated delegated/main
echo $$ > delegated/main/cgroup.procs
cd /tmp
setpriv --reuid=nobody --regid=nogroup --clear-groups /usr/bin/python3 {scenario}
"""


@pytest.mark.timeout(900)
def test_a_delegated_cgroup_holds_the_limits_and_is_never_left_behind(tmp_path):
    if not (unpacked := os.environ.get("SANDCELL_TEST_KERNEL")):
        pytest.skip("boots a kernel in qemu; set SANDCELL_TEST_KERNEL")
    found = {path.stem: path for path in Path(unpacked).rglob("*.ko")}
    modules = [name for name in MODULES.split() if name in found]
    for source in (shutil.which("busybox"), *map(found.get, modules)):
        shutil.copy(source, tmp_path)
    path = [str(ROOT), *(folder for folder in sys.path if folder.endswith("site-packages"))]
    script = SCRIPT.format(
        path=shlex.quote(":".join(path)), scenario=Path(__file__).with_name("cgroup_scenario.py")
    )
    (tmp_path / "init").write_text(INIT.format(modules=" ".join(modules), script=shlex.quote(script)))
    (tmp_path / "init").chmod(0o755)
    names = "\n".join(os.listdir(tmp_path)).encode()
    archive = subprocess.run(["cpio", "-o", "-H", "newc"], input=names, cwd=tmp_path, capture_output=True)
    (tmp_path / "initrd").write_bytes(archive.stdout)
    machine = ["qemu-system-x86_64", "-nographic", "-no-reboot", "-nic", "none", "-m", "768"]
    machine += ["-kernel", next(Path(unpacked).glob("boot/vmlinuz-*")), "-initrd", tmp_path / "initrd"]
    machine += ["-append", "console=ttyS0 loglevel=0 panic=-1 mitigations=off cryptomgr.notests"]
    machine += ["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]
    run = subprocess.run(
        machine, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=880
    )
    print(said := run.stdout.rpartition("Booting")[2] + run.stderr)
    assert "everything held" in said
