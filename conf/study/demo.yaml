# @package _global_
# What plays when no study is named: the first two games of each cell of Study 3.
defaults:
  - "3"
  - _self_
games: 2
