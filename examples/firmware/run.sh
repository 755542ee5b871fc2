#!/bin/sh
# run.sh FOLDER [gcc's options]: builds FOLDER's model.c and samples.h for a Cortex-M4F, and runs it.
# It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
set -eu
here=$(dirname "$0") folder=$1
shift
arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -O3 \
    -Wall -Wextra -Werror -ffunction-sections -fdata-sections -Wl,--gc-sections "$@" \
    -nostartfiles -T "$here/link.ld" -I "$folder" "$here/board.c" "$here/main.c" \
    "$folder/model.c" -lm -o "$folder/firmware.elf"
timeout 120 qemu-system-arm -M mps2-an386 -display none -monitor none -serial none -nic none \
    -semihosting-config enable=on,target=native -icount shift=7,align=off,sleep=off \
    -kernel "$folder/firmware.elf" 2>&1
