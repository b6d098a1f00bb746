# @package _global_
# The game with punishment of Herrmann, Thöni and Gächter (Science 319, 2008), under no name and the model's own.
study: punishment
games: 50
game:
  players: 4
  rounds: 10
  endowment: 20
  multiplier: 1.6
  stages: [contribute, punish]
pairings: [NNNN]
wordings: [pool]
