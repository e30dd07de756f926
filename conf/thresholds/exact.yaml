defaults:
  - default
  - _self_

margin: 0.0
drift: 0.0
worse_outputs: 0.0
