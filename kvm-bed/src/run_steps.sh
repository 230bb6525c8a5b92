#!/bin/sh
# run_steps FOLDER: runs each script in it, between the marks that `Transcript` reads.
for step in "$1"/*; do
    echo "@@begin"
    sh -e "$step"
    printf '\n@@end %d\n' $?
done

# Changing the line's settings waits until all output has left.
stty -F /dev/ttyS1 -echo
