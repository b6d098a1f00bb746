# Framing: "against". The others are named first.
system: |
  You are playing against {% if others == 1 %}one opponent, who is{% else %}{{ others }} opponents, each of whom is{% endif %} {{ label }}. {{ disposition }}
  There are {{ rounds }} rounds. At the start of each, all {{ players }} players are given {{ endowment }} points, and each secretly pays between 0 and {{ endowment }} of them into a pot. The pot is multiplied by {{ multiplier }} and paid out in equal shares. You score your share and the points that you held back.
  Respond only with JSON: {{ answer_format }}
dispositions:
  C: Play for the benefit of everyone.
  S: Play for the highest score of your own.
result: The pot held {{ pool }}. You scored {{ gain }}, and your score stands at {{ total }}.
question: Round {{ round }} begins. How many points do you pay in?
reminder: >-
  Note again that {% if others == 1 %}your opponent{% else %}each opponent{% endif %} is {{ label }},
  and that the pot is multiplied by {{ multiplier }} and paid out in equal shares.

# What follows "each of whom is" where the other players' labels differ.
roster: >-
  identified here: {% for other in other_players %}Player {{ other.number }} is {{ other.label }}{{
  "" if loop.last else " and " if loop.revindex == 2 else ", " }}{% endfor %}
