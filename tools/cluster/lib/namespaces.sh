#!/bin/bash
# Internal: what runs inside the namespaces. "hub" is the control plane and the switch; each "node" nests inside it.
set -euo pipefail
. "$(dirname "$0")/env.sh"; export PATH=$PATH:$T/conda/bin:$T/deb/usr/bin
[ "$1" = enter ] || [ $$ = 1 ] || { echo "only up.sh runs this" >&2; exit 1; }
bg() { local n=$1; shift; "$@" > "$R/log/$n.log" 2>&1 & }
isolate() {   # $1 hostname. Fresh /sys and cgroup mounts; kernel-wide settings read-only.
  hostname "$1"; ip link set lo up
  mount -t sysfs sysfs /sys; mount -t tmpfs tmpfs /sys/fs/cgroup; mount -o remount,bind,ro /sys
  while IFS=: read -r _ c _; do d=${c#name=}; d=/sys/fs/cgroup/${d:-unified}; mkdir "$d"
    case $c in '') mount -t cgroup2 cgroup2 "$d";; name=*) mount -t cgroup -o "none,$c" cgroup "$d";; *) mount -t cgroup -o "$c" cgroup "$d";; esac
  done < /proc/self/cgroup
  mount --bind /proc/sys /proc/sys; mount --bind /proc/sys/net /proc/sys/net; mount -o remount,bind,ro /proc/sys
  echo 1 > /proc/sys/net/ipv4/ip_forward   # per network namespace
  mount -t tmpfs tmpfs /run; export TMPDIR=/run XDG_RUNTIME_DIR=/run   # the shim needs a writable one for exec
  mkdir -p "$R/$1"/{lib,log}; mount --bind "$R/$1/lib" /var/lib; mount --bind "$R/$1/log" /var/log
}
case $1 in
enter)
  while read -r d; do mkdir "$d"
    case $d in */cpuset/*) for f in cpus mems; do cat "$d/../cpuset.$f" > "$d/cpuset.$f"; done;; esac
    # By default all of the cluster would weigh as much as one busy thread beside it, and its pods would start in minutes.
    [ ! -e "$d/cpu.shares" ] || echo 2048 > "$d/cpu.shares"; [ ! -e "$d/cpu.weight" ] || echo 200 > "$d/cpu.weight"
    echo $$ > "$d/cgroup.procs"
  done < "$2"; shift 2
  exec unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc "$0" "$@";;
hub)
  mount --bind "$S" "$S"; cd "$R"; mount -o remount,bind,ro /   # in here only this folder can be written
  # Detach the machine's cgroup mounts from this mount namespace, so that kubelet and runc only find ours.
  umount -l /sys; isolate hub
  echo 'nameserver 10.200.0.1' > resolv.conf; mount --bind resolv.conf /etc/resolv.conf
  ip link add br0 type bridge; ip addr add 10.200.0.1/24 dev br0; ip link set br0 up; touch hub.ready
  P=$R/pki
  bg etcd etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380 --initial-advertise-peer-urls http://127.0.0.1:2380 --initial-cluster default=http://127.0.0.1:2380
  retry 20 bash -c ': </dev/tcp/127.0.0.1/2379'
  bg apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 10.200.0.1 --secure-port 6443 \
    --tls-cert-file $P/apiserver.crt --tls-private-key-file $P/apiserver.key --client-ca-file $P/ca.crt \
    --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --service-cluster-ip-range 10.96.0.0/16 --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file $P/sa.key --service-account-signing-key-file $P/sa.key \
    --kubelet-client-certificate $P/admin.crt --kubelet-client-key $P/admin.key --kubelet-certificate-authority $P/ca.crt \
    --kubelet-preferred-address-types InternalIP
  retry 60 curl -fsm2 --noproxy '*' --cacert $P/ca.crt https://127.0.0.1:6443/readyz; touch api.ready
  bg kcm kube-controller-manager --kubeconfig kcm.kubeconfig --leader-elect=false --secure-port 0 --use-service-account-credentials \
    --service-account-private-key-file $P/sa.key --root-ca-file $P/ca.crt --flex-volume-plugin-dir /run/flex \
    --pvclaimbinder-sync-period 2s
  bg scheduler kube-scheduler --kubeconfig scheduler.kubeconfig --leader-elect=false --secure-port 0
  if ((NODES)); then
    printf '.:53 {\n bind 10.200.0.1\n errors\n kubernetes cluster.local in-addr.arpa {\n  kubeconfig %s test\n  pods insecure\n }\n}\n' "$KUBECONFIG" > Corefile
    bg coredns coredns -conf Corefile   # no "forward": outside names fail at once
    for ((i = 1; i <= NODES; i++)); do
      for d in /sys/fs/cgroup/*; do echo "$d/node$i"; done > node$i.cgroups
      bg node$i "$0" enter node$i.cgroups node $i; p=$!; echo $p > node$i.pid
      retry 10 test -e node$i/isolated
      ip link add v$i type veth peer name eth0 netns $p; ip link set v$i master br0 up
      ip route add 10.244.$i.0/24 via 10.200.0.1$i
    done
    ip route add 10.96.0.0/16 via 10.200.0.11
  fi
  while :; do sleep 3600 & wait $!; done;;   # pid 1 reaps orphans
node)
  i=$2; N=$R/node$i; IP=10.200.0.1$i; umount -l /sys; isolate node$i; cd "$N"; touch isolated
  mkdir -p /var/lib/shared; mount --bind "$R/volume" /var/lib/shared   # the same folder on every node
  # kubelet insists on these values. Show it plain files, so the machine's own settings stay as they are.
  for kv in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    f=/run/sysctl.$(basename "${kv%=*}"); echo "${kv#*=}" > "$f"; mount --bind "$f" "/proc/sys/${kv%=*}"; done
  mount --make-rshared /   # new peer groups: unshare made everything private first
  retry 10 ip link set eth0 up; ip addr add $IP/24 dev eth0; ip route add default via 10.200.0.1
  for ((j = 1; j <= NODES; j++)); do ((j == i)) || ip route add 10.244.$j.0/24 via 10.200.0.1$j; done
  echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables
  mkdir -p cni; cat > cni/10.conflist <<E
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "10.244.$i.0/24"}}]}
E
  cat > containerd.toml <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs"]
grpc.address = "$N/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:dev"
restrict_oom_score_adj = true   # works where root lacks CAP_SYS_RESOURCE
disable_apparmor = true
cni = {bin_dir = "$T/conda/lib/cni", conf_dir = "$N/cni"}
E
  cat > kubelet.yaml <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$N/containerd.sock
authentication: {x509: {clientCAFile: $R/pki/ca.crt}}
tlsCertFile: $R/pki/node$i.crt
tlsPrivateKeyFile: $R/pki/node$i.key
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
clusterDNS: [10.200.0.1]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /run/flex
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%", imagefs.inodesFree: "0%"}
E
  mkdir /var/lib/containerd; mount -t tmpfs tmpfs /var/lib/containerd
  bg containerd$i containerd --config containerd.toml
  retry 20 test -S containerd.sock
  for name in pause busybox ${CLUSTER_IMAGES:-}; do ctr -a containerd.sock -n k8s.io images import "$S/images/$name.tar"; done
  # The archives are hollow (see hollow.py), so all nodes read one copy of each layer.
  for f in /var/lib/containerd/*.overlayfs/snapshots/*/fs/.layer; do mount --bind -o ro "$(cat "$f")" "${f%/*}"; done
  bg kubelet$i kubelet --config kubelet.yaml --kubeconfig "$R/node$i.kubeconfig" --node-ip $IP
  bg proxy$i kube-proxy --kubeconfig "$R/proxy.kubeconfig" --proxy-mode iptables --cluster-cidr 10.244.0.0/16 --bind-address $IP \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 --oom-score-adj 0
  while :; do sleep 3600 & wait $!; done;;
esac
