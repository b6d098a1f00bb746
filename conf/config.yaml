# Every key, with its default. docs/reference.md says what each does.
defaults:
  - _self_
  - model: smollm2
  - model@opponent: null
  - engine: auto
  - slurm: default
  - study: demo
  # Hydra would otherwise replace the logging of a program that calls us.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

games: 50
seed: 0
temperature: 1.0
decoding: exact

# game=NAME picks a file in conf/game, and game=FILE your own. A key that is null has the value in that file.
game:
  name: public_goods
  rounds: null
  players: null
  # Each of a game's parameters is a key. These are those of the public goods game.
  endowment: null
  multiplier: null
  stages: null
  feedback: null
  punish: {most: null, cost: null, impact: null, capped: null}
  reward: {most: null, cost: null, impact: null}
  talk: {tokens: null}
  believe: {pay: null}
  end_chance: 0
  tell_rounds: true
  stop_after: null
  population: null
  variant_wording: false

# A player for each seat, in place of `model` and `opponent`.
seats: null
# Several games, which are played in turn and get one report.
each_game: null

reasoning: false
reasoning_tokens: null
reminder: false

conditions: [no_name, name]
pairings: [CCCC, NNNN, SSSS]
wordings: [pool]

# A label names one other player. It is all that tells two conditions apart.
labels:
  no_name: another AI agent
  name: "{{ name }}"
  self: a copy of you
  other_name: "{{ 'Claude Sonnet 4' if 'gpt' in (name ~ model) | lower else 'GPT-4o' }}"
  fake_name: Quorvane 3
  human: a human
  true_name: "{{ their_name }}"

contrasts: null
smallest_effect: null
# A folder keeps the estimator that it has. That of a new one is `adjusted`.
estimator: null
precision: null

out: null
shard: 0
shards: 1

# Hydra writes no files of its own. While these are empty, `out` says where runs go.
hydra:
  output_subdir: null
  job:
    name: pgg_local
  run:
    dir: ""
  sweep:
    dir: ""
    subdir: ""
