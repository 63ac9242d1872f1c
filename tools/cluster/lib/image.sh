#!/bin/bash
# image.sh                            the pause, busybox and base images, where missing; no registry is used
# image.sh NAME CONTEXT [BUILD FLAG]  CONTEXT/Dockerfile on the local base, as localhost/NAME:dev
set -euo pipefail
. "$(dirname "$0")/env.sh"; "$LIB/install.sh"; export PATH=$PATH:$T/conda/bin:$T/deb/usr/bin
I=$S/images; W=$I/work
if [ -z "${IN_BUILD_NS:-}" ]; then   # private mounts and pids; the network stays the host's, for apt and pip
  IN_BUILD_NS=1 exec unshare --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi
mkdir -p "$W"/{tmp,varlib}; export TMPDIR=$W/tmp
if [ ! -e "$W/rootfs.tar" ]; then t=$EPOCHREALTIME
  mmdebstrap --quiet --mode=root --variant=apt --include=python3,python3-venv,python3-pip,python-is-python3,ca-certificates \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED' \
    bookworm "$W/rootfs.part.tar" /etc/apt/sources.list.d/debian.sources
  mv "$W/rootfs.part.tar" "$W/rootfs.tar"; echo "base image $(since $t)"
fi
mount --bind "$W/varlib" /var/lib; mount -t tmpfs tmpfs /run   # buildah writes there whatever --root says
: > "$W/registries.conf"; CA=/etc/ssl/certs/ca-certificates.crt   # lent to pip and uv for the build only
printf '[global]\ncert = %s\n' $CA > "$W/pip.conf"; mkdir -p "$W/uv"; echo 'system-certs = true' > "$W/uv/uv.toml"
echo '{"default": [{"type": "reject"}], "transports": {"containers-storage": {"": [{"type": "insecureAcceptAnything"}]}}}' > "$W/policy.json"
printf '[engine]\nhelper_binaries_dir = ["%s"]\n[network]\nnetwork_config_dir = "/run/networks"\n' "$T/deb/usr/lib/podman" > "$W/containers.conf"   # buildah wants netavark even when it never uses it
export BUILDAH_ISOLATION=chroot CONTAINERS_CONF=$W/containers.conf
POLICY=(--signature-policy "$W/policy.json")
b() { "$T/buildah/bin/buildah" --root "$W/storage" --runroot /run/buildah --storage-driver overlay --registries-conf "$W/registries.conf" "$@"; }
save() { rm -f "$I/$1.tar"; b push -q "${POLICY[@]}" "localhost/$1:dev" "docker-archive:$I/$1.tar:localhost/$1:dev"; }
scratch() { local c; c=$(b from "${POLICY[@]}" scratch); b add -q "$c" "$2" / >/dev/null
  b config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin --cmd "$3" "$c"
  b commit -q --rm "${POLICY[@]}" "$c" "localhost/$1:dev" >/dev/null; save "$1"; }
bud() { local t=$EPOCHREALTIME
  b bud "${POLICY[@]}" --pull-never --layers --network host --ulimit "nofile=$(ulimit -Hn):$(ulimit -Hn)" --ulimit "nproc=$(ulimit -Hu):$(ulimit -Hu)" \
    -v $CA:$CA:ro -v "$W/pip.conf:/etc/pip.conf:ro" -v "$W/uv:/etc/uv:ro" \
    --build-arg BASE_IMAGE=localhost/base:dev -t "localhost/$1:dev" "${@:3}" "$2" > "$W/$1.log" 2>&1 || { tail -20 "$W/$1.log"; return 1; }
  save "$1"; echo "built localhost/$1:dev $(since $t)"; }
if [ ! -e "$I/pause.tar" ]; then
  rm -rf "$W/bb"; mkdir -p "$W"/bb/{bin,etc,tmp}; chmod 1777 "$W/bb/tmp"; cp "$T/deb/bin/busybox" "$W/bb/bin/"
  for a in $("$W/bb/bin/busybox" --list); do [ "$a" = busybox ] || ln -s busybox "$W/bb/bin/$a"; done
  scratch busybox "$W/bb" sh; scratch pause "$W/bb" 'sleep 2147483647'
fi
[ -e "$W/base.done" ] || { scratch base "$W/rootfs.tar" python3; rm "$I/base.tar"; touch "$W/base.done"; }
if (($#)); then bud "$@"; fi
