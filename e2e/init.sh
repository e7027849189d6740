#!/bin/bash
# PID 1 of a test node. $1 is the node's directory, whose disk/ outlives a reboot.
# Every path that a daemon or an installer writes to is made private here.
set -eu
[ $$ = 1 ] || exit 2
dir=$1

if [ "${2:-}" = systemd ]; then
	# Still PID 1, now with mounts of its own. systemd gets cgroup2 alone, since
	# v1 hierarchies are machine-wide, and no unit but those named below.
	umount -R /sys/fs/cgroup
	mount -t cgroup2 cgroup2 /sys/fs/cgroup
	mkdir -p /run/dev && mount -t tmpfs tmpfs /run/dev
	cp -a /dev/{null,zero,full,random,urandom,tty,ptmx} /run/dev/
	mkdir /run/dev/{pts,shm}
	touch "$dir/console.log" /run/dev/console
	mount --bind "$dir/console.log" /run/dev/console
	mount --rbind /run/dev /dev
	mount --rbind /proc/sys /proc/sys
	mount -t tmpfs tmpfs /tmp
	mount -t tmpfs tmpfs /var/tmp
	for path in /proc/sys /sys /; do mount -o remount,bind,ro $path; done
	for target in sysinit basic timers shutdown; do
		printf '[Unit]\nDefaultDependencies=no\n' >/etc/systemd/system/$target.target
	done
	printf '[Unit]\nWants=timers.target\n' >/etc/systemd/system/node.target
	exec setpriv --bounding-set -sys_module,-sys_time,-sys_boot,-sys_rawio,-syslog,-audit_control,-audit_read \
		env -i container=e2e SYSTEMD_UNIT_PATH=/etc/systemd/system:/usr/local/lib/systemd/system \
		SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none \
		/lib/systemd/systemd --system --unit=node.target --log-target=console
fi

echo node >/proc/sys/kernel/hostname
mount -t tmpfs tmpfs /run
for path in var/lib var/log; do
	mkdir -p "$dir/disk/$path"
	mount --bind "$dir/disk/$path" /$path
done
for path in etc opt usr; do
	mkdir -p "$dir/disk/$path" "$dir/work/$path"
	mount -t overlay overlay -o "lowerdir=/$path,upperdir=$dir/disk/$path,workdir=$dir/work/$path" /$path
done
for path in etc/cni opt/cni etc/systemd/system usr/local/lib/systemd; do
	mkdir -p /$path "$dir/disk/own/$path"
	mount --bind "$dir/disk/own/$path" /$path
done
for path in usr/lib/cni usr/libexec/cni etc/kubernetes; do # the overlays have brought the machine's back
	mkdir -p "$dir/disk/own/$path"
	[ ! -d /$path ] || mount --bind "$dir/disk/own/$path" /$path
done
rm -f /etc/crictl.yaml /etc/default/ipam-gc

umount -R /sys/fs/cgroup
mount -t sysfs sysfs /sys
if [ "$(wc -l </proc/self/cgroup)" = 1 ]; then
	# On cgroup v2, a group that hands controllers down may hold no process.
	unified=/sys/fs/cgroup
	mount -t cgroup2 cgroup2 $unified
	mkdir $unified/init
	while read -r pid; do [ "$pid" = 0 ] || echo "$pid" >$unified/init/cgroup.procs; done <$unified/cgroup.procs
	sed 's/[a-z_]\+/+&/g' $unified/cgroup.controllers >$unified/cgroup.subtree_control
else
	unified=/sys/fs/cgroup/unified
	mount -t tmpfs tmpfs /sys/fs/cgroup
	while IFS=: read -r _ controllers _; do
		name=${controllers#name=}
		path=/sys/fs/cgroup/${name:-unified}
		mkdir "$path"
		case $controllers in
		'') mount -t cgroup2 cgroup2 "$path" ;;
		name=*) mount -t cgroup -o "none,$controllers" cgroup "$path" ;;
		*) mount -t cgroup -o "$controllers" cgroup "$path" ;;
		esac
	done </proc/self/cgroup
fi

# kubelet sets these, and they are machine-wide.
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
	cat /proc/sys/$name >"/run/sysctl-${name##*/}"
	mount --bind "/run/sysctl-${name##*/}" /proc/sys/$name
done
cat /proc/sys/kernel/random/uuid >/run/boot_id
mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
mount --make-rshared /
ip link set lo up

become_systemd() {
	mkdir $unified/systemd
	echo 1 >$unified/systemd/cgroup.procs
	exec unshare --mount --cgroup --propagation slave "$0" "$dir" systemd
}
trap become_systemd USR1
# The tests enter the namespaces of this child, which stay as they are.
sleep infinity &
touch "$dir/booted"
while :; do wait || :; done
