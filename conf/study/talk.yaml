# @package _global_
# Study 3, with a message from each player before it contributes.
defaults:
  - "3"
  - _self_

study: talk
game:
  stages: [talk, contribute]
