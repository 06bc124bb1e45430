#!/bin/sh
# Waits for its input to close, and then removes a lab's folder and the cgroups named after it.
# Both can go only once the last process has, so it tries for a while.
read -r _
folder=$1
tries=300
while [ $((tries -= 1)) -gt 0 ]; do
  busy=
  for cgroup in /sys/fs/cgroup/"${folder##*/}" /sys/fs/cgroup/*/"${folder##*/}"; do
    [ ! -d "$cgroup" ] || find "$cgroup" -depth -type d -delete || busy=yes
  done
  [ -z "$busy" ] && rm -rf -- "$folder" && break
  sleep 0.1
done
