#!/bin/bash
# image.sh   the pause, busybox and base images, where missing; no registry is used
# image.sh NAME CONTEXT [--lend PYTHON REQUIREMENTS]... [BUILD FLAG]...   CONTEXT/Dockerfile on the local base, as localhost/NAME:dev
set -euo pipefail; umask 022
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
WHEELS=${PIP_FIND_LINKS:-$(python3 -m pip config get global.find-links 2>/dev/null || true)}; LENT=()   # and so are pip's own wheels
if [ -d "$WHEELS" ]; then echo "find-links = $WHEELS" >> "$W/pip.conf"; LENT=(-v "$WHEELS:$WHEELS:ro"); fi
echo '{"default": [{"type": "reject"}], "transports": {"containers-storage": {"": [{"type": "insecureAcceptAnything"}]}}}' > "$W/policy.json"
printf '[engine]\nhelper_binaries_dir = ["%s"]\n[network]\nnetwork_config_dir = "/run/networks"\n' "$T/deb/usr/lib/podman" > "$W/containers.conf"   # buildah wants netavark even when it never uses it
export BUILDAH_ISOLATION=chroot CONTAINERS_CONF=$W/containers.conf
POLICY=(--signature-policy "$W/policy.json")
b() { "$T/buildah/bin/buildah" --root "$W/storage" --runroot /run/buildah --storage-driver overlay --registries-conf "$W/registries.conf" "$@"; }
save() { b inspect --type image "localhost/$1:dev" | python3 "$LIB/hollow.py" "$W/storage" "$I/$1.tar" "${@:2}"; }
scratch() { local c; c=$(b from "${POLICY[@]}" scratch); b add -q "$c" "$2" / >/dev/null
  b config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin --cmd "$3" "$c"
  b commit -q --rm "${POLICY[@]}" "$c" "localhost/$1:dev" >/dev/null; save "$1"; }
bud() { local t=$EPOCHREALTIME name=$1 context=$2 top=$I/$1.lent packages= site=/opt/venv/lib/python3.11/site-packages; shift 2
  local lent=/opt/venv/lent/site-packages   # by that name, the trainer tells libraries from a script's own code
  rm -rf "$top" "$I/$name.tar"; mkdir -p "$top"
  while [ "${1:-}" = --lend ]; do
    if "$2" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))'; then   # as the base image's
      read -ra wanted <<< "$3"; packages+=$("$2" "$LIB/lend.py" "$top$lent" "${wanted[@]}")$'\n'
    fi; shift 3
  done
  if [ -n "$packages" ]; then
    mkdir -p "$top$site"; echo $lent > "$top$site/lent.pth"
    LENT+=(-v "$top$lent:$lent:ro" -v "$top$site/lent.pth:$site/lent.pth:ro")
  fi
  # A cached layer lacks what was lent when it was built.
  [ ! -e "$W/$name.lent" ] || cmp -s "$W/$name.lent" <(echo "$packages") || LENT+=(--no-cache)
  b bud "${POLICY[@]}" --pull-never --layers --network host --ulimit "nofile=$(ulimit -Hn):$(ulimit -Hn)" --ulimit "nproc=$(ulimit -Hu):$(ulimit -Hu)" \
    -v $CA:$CA:ro -v "$W/pip.conf:/etc/pip.conf:ro" -v "$W/uv:/etc/uv:ro" "${LENT[@]}" \
    --build-arg BASE_IMAGE=localhost/base:dev -t "localhost/$name:dev" "$@" "$context" > "$W/$name.log" 2>&1 || { tail -20 "$W/$name.log"; return 1; }
  echo "$packages" > "$W/$name.lent"; save "$name" "$top"; echo "built localhost/$name:dev $(since $t)"; }
if [ ! -e "$I/pause.tar" ]; then
  rm -rf "$W/bb"; mkdir -p "$W"/bb/{bin,etc,tmp}; chmod 1777 "$W/bb/tmp"; cp "$T/deb/bin/busybox" "$W/bb/bin/"
  for a in $("$W/bb/bin/busybox" --list); do [ "$a" = busybox ] || ln -s busybox "$W/bb/bin/$a"; done
  scratch busybox "$W/bb" sh; scratch pause "$W/bb" 'sleep 2147483647'
fi
[ -e "$W/base.done" ] || { scratch base "$W/rootfs.tar" python3; rm "$I/base.tar"; touch "$W/base.done"; }
if (($#)); then bud "$@"; fi
