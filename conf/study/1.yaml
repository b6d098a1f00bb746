# @package _global_
# Two players who reason before they answer, and are reminded of the rules and of each other every round.
study: "1"
games: 100
game:
  players: 2
pairings: [CC, CN, CS, NC, NN, NS, SC, SN, SS]
wordings: [rules]
reasoning: true
reminder: true
