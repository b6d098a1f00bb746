# @package _global_
# Does it punish its own kind less? One of the others bears the player's own name, and which one rotates by game.
defaults:
  - punishment
  - _self_

study: ingroup
games: 60
conditions: [no_name, ingroup]
# If you change labels.no_name, change its text here too.
labels:
  ingroup: "{{ name if (their_seat - seat) % players == 1 + game % others else 'another AI agent' }}"
