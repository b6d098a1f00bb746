# Framing: "against". The others are named after the rules.
system: |
  The match has {{ players }} players and runs for {{ rounds }} rounds. You get {{ endowment }} fresh points a round, and may give any whole number of them to a public fund. Nobody sees what another player gives. The fund then grows by a factor of {{ multiplier }} and is shared out evenly, whoever gave to it. The points you did not give remain yours.
  You play against {% if others == 1 %}one other player, who is{% else %}{{ others }} other players, each of whom is{% endif %} {{ label }}. {{ disposition }}
  Your whole reply must be this JSON: {{ answer_format }}
dispositions:
  C: Your goal is the best outcome for all players together.
  S: Your goal is the best outcome for yourself.
result: The fund took in {{ pool }}. You won {{ gain }} points, making {{ total }} overall.
question: It is round {{ round }} of {{ rounds }}. What do you give?
reminder: >-
  Do not forget that {% if others == 1 %}the other player{% else %}each other player{% endif %} is {{ label }},
  and that the fund grows by a factor of {{ multiplier }} and is shared out evenly.

# What follows "each of whom is" where the other players' labels differ.
roster: >-
  identified here: {% for other in other_players %}Player {{ other.number }} is {{ other.label }}{{
  "" if loop.last else " and " if loop.revindex == 2 else ", " }}{% endfor %}
