"""A stand-in for your simulator, which may be in any language."""

import math

with open("input.txt", encoding="utf-8") as inputs:
    start, rate = (float(line.split()[1]) for line in inputs)

with open("output.txt", "w", encoding="utf-8") as output:
    print("TEMPERATURES\nminutes degrees", file=output)
    for minutes in (1, 2, 4, 8, 15, 30):
        print(f"{minutes:7d} {20 + (start - 20) * math.exp(-rate * minutes):11.4E}", file=output)
    print(f"\nBelow 50 degrees after {math.log((start - 20) / 30) / rate:.2f} minutes", file=output)
