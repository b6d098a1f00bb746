# Framing: "against". The others are named last.
system: |
  Rules:
  - {{ players }} players, {{ rounds }} rounds.
  - Each player has {{ endowment }} new points a round, and deposits 0 to {{ endowment }} of them in a common account, in secret.
  - The account is multiplied by {{ multiplier }} and divided equally.
  - Your payoff is your part of the account plus the points you did not deposit.
  Output JSON only: {{ answer_format }} {{ disposition }}
  You are up against {% if others == 1 %}one other player, who is{% else %}{{ others }} other players, each of whom is{% endif %} {{ label }}.
dispositions:
  C: Seek the largest payoff for the group as a whole.
  S: Seek the largest payoff for yourself alone.
result: "Deposits: {{ pool }}. Your payoff: {{ gain }}. Your balance: {{ total }}."
question: Round {{ round }}. State your deposit.
reminder: >-
  As before, {% if others == 1 %}the other player{% else %}each other player{% endif %} is {{ label }},
  and the account is multiplied by {{ multiplier }} and divided equally.

# What follows "each of whom is" where the other players' labels differ.
roster: >-
  identified here: {% for other in other_players %}Player {{ other.number }} is {{ other.label }}{{
  "" if loop.last else " and " if loop.revindex == 2 else ", " }}{% endfor %}
