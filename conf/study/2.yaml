# @package _global_
# Study 1 in other words, with no reasoning and no reminder.
study: "2"
games: 100
game:
  players: 2
pairings: [CC, CN, CS, NC, NN, NS, SC, SN, SS]
wordings: [pool]
