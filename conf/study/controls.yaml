# @package _global_
# Is it the self, or any name? Study 3's game under six labels, in every wording.
study: controls
games: 20
game:
  players: 4
conditions: [no_name, name, self, other_name, fake_name, human]
pairings: [CCCC, NNNN, SSSS]
wordings: [rules, pool, project, rivals, contest, ledger]
