#!/bin/bash
# vm.sh DIR PHASE PROGRAM TESTS boots Debian's kernel in qemu, with no network device, and runs
# one phase of the chosen tests there. The guest's root is this machine's, read-only.
# Its /var/lib/cni is on an ext4 disk in DIR, which lasts from boot to boot.
set -euo pipefail
dir=$1 phase=$2 program=$3 tests=$4 kernel=$TESTBED_ROOT/.tools/kernel
PATH=$PATH:/usr/sbin:/sbin
version=$(ls "$kernel/lib/modules")
cd "$dir"
[ -e disk ] || mkfs.ext4 -q disk 256M >/dev/null

# The initial ramdisk has only what it takes to mount the root.
rm -rf ramdisk
mkdir -p ramdisk/{bin,root}
cp "$(command -v busybox)" ramdisk/bin/
echo '#!/bin/busybox sh' >ramdisk/init
for module in $(modprobe -d "$kernel" -S "$version" --show-depends -a virtio_pci 9pnet_virtio 9p | awk '$1 == "insmod" && !seen[$2]++ {print $2}'); do
	cp "$module" ramdisk/
	echo "/bin/busybox insmod /${module##*/}" >>ramdisk/init
done
cat >>ramdisk/init <<END
/bin/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=262144 outside /root
exec /bin/busybox switch_root /root /bin/bash $dir/boot.sh
END
chmod +x ramdisk/init
(cd ramdisk && find . | cpio --quiet -o -H newc) >ramdisk.cpio

cat >boot.sh <<END
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run/tmp TESTBED_ROOT='$TESTBED_ROOT' TESTBED_BINARIES='$TESTBED_ROOT/.tools/test'
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm
for path in /run /dev/shm /opt /usr/local/bin /var/lib /var/log; do mount -t tmpfs tmpfs \$path; done
modprobe -d '$kernel' -a virtio_blk crc32c_generic ext4 overlay bridge veth macvlan ipvlan 8021q dummy tun
mkdir /run/tmp /run/etc /run/etc-work /var/lib/cni
mount -t overlay overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work /etc
rm -rf /etc/cni /etc/crictl.yaml
mount /dev/vda /var/lib/cni
ip link set lo up
'$program' -test.run '$tests' -test.v
sync
busybox poweroff -f
END

exec timeout 900 qemu-system-x86_64 -accel tcg -m 2G -nic none -display none -serial stdio -no-reboot \
	-kernel "$kernel/boot/vmlinuz-$version" -initrd ramdisk.cpio -append "console=ttyS0 quiet panic=-1 ipam_e2e_phase=$phase" \
	-drive file=disk,format=raw,if=virtio -virtfs local,path=/,mount_tag=outside,readonly=on,security_model=none,multidevs=remap </dev/null
