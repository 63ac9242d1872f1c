#!/bin/bash
# up.sh [NODES]   a real cluster inside new namespaces; NODES=0 is the control plane alone (default 1).
set -euo pipefail
. "$(dirname "$0")/env.sh"; export NODES=${1:-1}; t0=$EPOCHREALTIME
! hub_pid >/dev/null || { echo "already up: cluster down first" >&2; exit 1; }
"$LIB/down.sh"; "$LIB/install.sh"; ((NODES == 0)) || "$LIB/image.sh"
rm -rf "$R"; mkdir -p "$R"/{pki,log,volume}; chmod 1777 "$R/volume"; chmod 700 "$R/pki"; cd "$R/pki"
trap '"$LIB/down.sh"' ERR

key() { openssl ecparam -name prime256v1 -genkey -noout -out "$1.key"; }
cert() { key "$1"; openssl req -x509 -new -key "$1.key" -subj "$2" -CA ca.crt -CAkey ca.key -days 30 -out "$1.crt" \
  -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth ${3:+-addext subjectAltName=$3}; }
user() { cert "$1" "$2" "${4:-}"; cat > "$R/$1.kubeconfig" <<E
apiVersion: v1
kind: Config
current-context: test
clusters: [{name: test, cluster: {server: "https://${3:-127.0.0.1}:6443", certificate-authority: $PWD/ca.crt}}]
users: [{name: u, user: {client-certificate: $PWD/$1.crt, client-key: $PWD/$1.key}}]
contexts: [{name: test, context: {cluster: test, user: u}}]
E
}
key ca; key sa
openssl req -x509 -new -key ca.key -subj /CN=test-ca -days 30 -addext keyUsage=critical,keyCertSign,digitalSignature -out ca.crt
cert apiserver /CN=apiserver IP:127.0.0.1,IP:10.200.0.1,IP:10.96.0.1,DNS:localhost,DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local
user admin /O=system:masters/CN=admin; user kcm /CN=system:kube-controller-manager; user scheduler /CN=system:kube-scheduler
user proxy /CN=system:kube-proxy 10.200.0.1
for ((i = 1; i <= NODES; i++)); do user node$i /O=system:nodes/CN=system:node:node$i 10.200.0.1 IP:10.200.0.1$i; done

# One new cgroup per hierarchy, under the one we are in; down.sh removes exactly these.
cd "$R"; while IFS=: read -r _ c p; do c=${c#name=}; echo "/sys/fs/cgroup/${c:-unified}${p%/}/test-cluster-$$"; done < /proc/self/cgroup > cgroups
setsid "$LIB/namespaces.sh" enter "$R/cgroups" hub </dev/null > log/hub.log 2>&1 &
retry 10 test -e hub.ready
pid=$(pgrep -P $! | head -1); echo "$pid $(readlink /proc/$pid/ns/pid)" > pid
k() { inside kubectl --kubeconfig "$KUBECONFIG" --request-timeout 5s "$@"; }
retry 60 test -e api.ready; echo "apiserver ready $(since $t0)"
retry 60 k get serviceaccount default; echo "controllers ready $(since $t0)"
ready() { [ "$(k get nodes -o jsonpath='{range .items[*]}{.status.conditions[?(@.type=="Ready")].status}{.spec.taints}{"\n"}{end}' | grep -cx True)" = "$NODES" ]; }
if ((NODES)); then retry 300 ready; echo "$NODES node(s) ready $(since $t0)"; fi
