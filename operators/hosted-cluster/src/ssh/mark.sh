# shellcheck shell=sh disable=SC2154
# Replaces the operator's marker. It is given: marker.
umask 077
mkdir -p /var/lib/windvane
# The file is overwritten in place, so that the next tenant does not find the last marker in a freed block.
printf '%s\n' "$marker" 1<>/var/lib/windvane/marker
sync /var/lib/windvane/marker
