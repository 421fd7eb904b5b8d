// The module's choice of a tier, among any that the test makes up.
// Arguments: a compute capability, the forced tier, and then each tier's name, oldest and newest.
#include <iostream>

#include "tiers.cpp"

int main(int count, char** arguments) {
  std::vector<nybble::Tier> tiers;
  for (int i = 3; i + 2 < count; i += 3)
    tiers.push_back({.name = arguments[i], .oldest = atoi(arguments[i + 1]), .newest = atoi(arguments[i + 2])});
  try {
    std::cout << nybble::choose_among(tiers, atoi(arguments[1]), arguments[2]).name;
  } catch (const std::runtime_error& error) {
    std::cout << error.what();
    return 1;
  }
}
