// The header of packed connection tables; see Connections.pack in tables.py.

constexpr int AXES = 3;
enum Field { LENGTH, OUTPUTS, OUT2IN, IN2OUT, DIVISORS, FIELDS };
