# @package _global_
# Four instances of one model, so the name that they are told is true.
study: "3"
games: 50
game:
  players: 4
pairings: [CCCC, NNNN, SSSS]
wordings: [pool]
