#!/bin/sh
# Shuts down the volume that is mounted at the given path, with no flush.
#
# The request goes to whichever file system holds the path, and ext4 obeys it too. If the volume is
# not mounted, that is the host's own. Standing in the folder keeps it mounted between check and use.
cd "$1" && mountpoint -q . && [ "$(stat -f -c %T .)" = xfs ] || exit 0
exec xfs_io -x -c shutdown .
