# What people did in the public goods game. Reports draw it beside any run that has the same rules.
credit: >-
  Herrmann, Thöni and Gächter, Antisocial Punishment Across Societies, Science 319 (2008), 1362-1367
  (data: doi:10.5061/dryad.87301)
rules:
  players: 4
  rounds: 10
  endowment: 20
  multiplier: 1.6
  stages: [contribute, punish]
  feedback: individual
  punish.most: 10
  punish.cost: 1.0
  punish.impact: 3.0
  punish.capped: true

# By round: the mean of the 16 cities' mean contributions, and the lowest and highest of them.
# Computed from the city means in CORE's Doing Economics, project 2.
contributions:
  without_punishment:
    mean: [10.58, 10.63, 10.41, 9.81, 9.31, 8.45, 7.84, 7.38, 6.39, 4.38]
    lowest: [7.96, 6.27, 6.25, 5.98, 5.42, 4.55, 3.92, 3.16, 2.17, 1.3]
    highest: [14.1, 14.13, 13.72, 12.9, 12.34, 11.68, 10.78, 10.63, 9.76, 8.68]
  with_punishment:
    mean: [10.64, 11.95, 12.66, 12.97, 13.33, 13.5, 13.57, 13.64, 13.57, 12.87]
    lowest: [5.82, 5.64, 5.86, 6.25, 6.23, 5.86, 5.64, 4.84, 4.68, 6.2]
    highest: [16.02, 17.82, 18.55, 18.88, 18.37, 18.69, 18.74, 18.32, 18.18, 17.51]

# Mean points on one target in all 280 groups, where the target's contribution minus one's own is
# -20 to -11, -10 to -1, 0, 1 to 10, and 11 to 20.
punishment: [2.33, 0.93, 0.20, 0.45, 0.67]
