# shellcheck shell=sh
# Prints the operator's marker, the name of the node that join.sh installed, and the host's addresses.
first_line() {
  if [ -f "$1" ]; then head -c 100 "$1" | head -n 1; fi
}
echo "marker=$(first_line /var/lib/windvane/marker)"
echo "node=$(first_line /opt/windvane/node)"
echo "addresses=$(hostname --all-ip-addresses)"
