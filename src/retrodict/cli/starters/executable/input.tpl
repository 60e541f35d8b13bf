start {{start:12.5E}}
rate  {{rate:12.5E}}
