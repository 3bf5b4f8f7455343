#!/bin/sh
# Runs as root before the gateway: creates the CA and the admin token, and lets the gateway use them.
set -eu
certs="$(dirname "$0")/../../certs"
user="${GATEWAY_USER:-10001}"
group="${GATEWAY_GROUP:-10001}"

courtesy config check
courtesy ca >/dev/null
# The folder stays its owner's, so that Git can still work in it.
chgrp "$group" "$certs"
chmod g+rwx "$certs"
chown "$user:$group" "$certs"/*.key

if [ ! -s "$certs/admin-token.sha256" ]; then
    printed="$(courtesy token 2>/dev/null)"
    echo "The dashboard's admin token, shown only this once: $(echo "$printed" | head -n 1)"
    echo "$printed" | cut -s -d '"' -f 2 >"$certs/admin-token.sha256"
fi
