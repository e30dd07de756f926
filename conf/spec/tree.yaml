method: tree
