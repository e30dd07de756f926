method: mtp
